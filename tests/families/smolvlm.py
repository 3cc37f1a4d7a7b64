from inlaid import Image, Video
from tests import tiny

write = tiny.smolvlm


def media():
    return [
        Image(tiny.picture(150, 70, 1)),
        Image(tiny.picture(30, 40, 2), detail="low"),
        Video([tiny.picture(64, 48, seed) for seed in (4, 5)]),
    ]
