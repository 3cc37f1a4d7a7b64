"""`inlaid info`"""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

import inlaid
from inlaid.cli import flags
from inlaid.cli.terminal import print_json, print_text

SIZES = ("_memory", "_cache", "budget", "weights", "working", "total")


@flags.with_flag_groups
def info(
    *,
    model: Annotated[str | None, Option("--model", "-m", help="Plan this model's memory.")] = None,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
) -> None:
    """Show what Inlaid would use here, and a model's memory plan without fetching its weights."""
    from importlib.metadata import version

    from inlaid.config.engine import EngineConfig, choose_threads
    from inlaid.models import model_types
    from inlaid.ops import has_torch, instruction_sets, select_backend
    from inlaid.scheduling.machine import available_memory
    from inlaid.scheduling.memory import format_size

    threads = choose_threads(engine_flags.threads)
    facts: dict[str, Any] = {
        "version": inlaid.__version__,
        "torch": version("torch") if has_torch() else None,
        "instruction_set": select_backend(engine_flags.device, threads).name,
        "instruction_sets": instruction_sets(),
        "threads": threads,
        "available_memory": available_memory(),
        "families": model_types(),
    }
    if model:
        config = EngineConfig(model, **engine_flags.options())
        plan = config.plan
        facts |= {
            "model": model,
            "abilities": config.abilities,
            "input": config.inputs,
            "precision": config.precisions,
            "memory_plan": asdict(plan) | {"total": plan.total, "fits": plan.fits},
        }
    if as_json:
        print_json(facts)
        return

    plan_facts = facts.pop("memory_plan", {})
    for name, value in (facts | plan_facts).items():
        if name.endswith(SIZES):
            value = format_size(value)
        elif isinstance(value, dict):
            value = ", ".join(f"{part} {precision}" for part, precision in value.items())
        elif isinstance(value, list):
            value = ", ".join(value) or "none"
        elif isinstance(value, bool):
            value = "yes" if value else "no"
        elif value is None:
            value = "not installed"
        print_text(f"{name.replace('_', ' '):<18}{value}\n")
