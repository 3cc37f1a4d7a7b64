"""A tiny checkpoint of each family.

Each module has `write(folder)`, which returns transformers' model, and `media()`, which gives a few
small items of every modality that the family takes. Its prompts must fit in 300 tokens each.
"""

import pkgutil

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
