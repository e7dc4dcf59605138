"""Draws the pictures in images/: five ImageNet classes that a few lines and circles can show."""

import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 224
SPLITS = {"test": 6, "train": 3}  # pictures of each class


def clock(draw, rng):
    radius = rng.randint(80, 105)

    def at(turn, share):
        return 112 + radius * share * math.sin(turn * math.tau), 112 - radius * share * math.cos(turn * math.tau)

    draw.circle((112, 112), radius, "white", "black", rng.randint(3, 9))
    for hour in range(1, 13):
        draw.text(at(hour / 12, 0.76), str(hour), "black", anchor="mm", font_size=radius // 5)
    for share, width in ((0.45, 6), (0.65, 3)):
        draw.line([at(0, 0), at(rng.random(), share)], "black", width)


def envelope(draw, rng):
    left, top = rng.randint(10, 35), rng.randint(45, 65)
    right, bottom, tip = SIZE - left, SIZE - top, (112, rng.randint(115, 135))
    paper = rng.choice(["white", "ivory", "wheat"])
    draw.rectangle((left, top, right, bottom), paper, "gray", 2)
    draw.line([(left, bottom), (112, 100), (right, bottom)], "gray", 2)
    draw.polygon([(left, top), tip, (right, top)], paper, "gray", 2)


def crossword(draw, rng):
    cells, number = rng.randint(8, 12), 0
    step = 208 // cells
    for y in range(8, 8 + cells * step, step):
        for x in range(8, 8 + cells * step, step):
            blocked = rng.random() < 0.2
            draw.rectangle((x, y, x + step, y + step), "black" if blocked else "white", "black")
            if not blocked and rng.random() < 0.3:
                number += 1
                draw.text((x + 2, y), str(number), "black", font_size=8)


def maze(draw, rng):
    cells = rng.randint(9, 14)
    step, seen, path = 200 // cells, {(0, 0)}, [(0, 0)]
    draw.rectangle((8, 8, 12 + cells * step, 12 + cells * step), rng.choice(["black", "darkgreen", "navy"]))
    while path:
        x, y = path[-1]
        near = [(x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)]
        free = [cell for cell in near if cell not in seen and min(cell) >= 0 and max(cell) < cells]
        if not free:
            path.pop()
            continue
        path.append(rng.choice(free))
        seen.add(path[-1])
        first, last = sorted(path[-2:])
        draw.rectangle([*(12 + n * step for n in first), *(8 + (n + 1) * step for n in last)], "white")


def traffic_light(draw, rng):
    x, lit = rng.randint(70, 154), rng.randrange(3)
    draw.rectangle((x - 6, 170, x + 6, SIZE), "dimgray")
    draw.rounded_rectangle((x - 32, 12, x + 32, 180), 12, "black")
    for place, (on, off) in enumerate([("red", "#500"), ("gold", "#540"), ("lime", "#041")]):
        draw.circle((x, 43 + 53 * place), 22, on if place == lit else off, "gray", 2)


def main():
    rng = random.Random(0)
    for split, count in SPLITS.items():
        for subject in (clock, crossword, envelope, maze, traffic_light):
            folder = Path(__file__).parent / "images" / split / subject.__name__
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                image = Image.new("RGB", (SIZE, SIZE), tuple(rng.randint(150, 240) for _ in range(3)))
                subject(ImageDraw.Draw(image), rng)
                image.quantize(16).save(folder / f"{number}.png", optimize=True)


if __name__ == "__main__":
    main()
