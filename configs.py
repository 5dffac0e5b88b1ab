"""The leaderboard's shapes, and the kernel and tile pinned for each on each GPU.

`mxfp4-mm tune` prints entries for these tables. After an edit, run `python tools/bundle.py`.
"""

Shape = tuple[int, int, int]
Entry = dict[str, str | int]

# (M, N, K): seed
TEST_SHAPES: dict[Shape, int] = {
    (8, 2112, 7168): 124,
    (16, 3072, 1536): 6635,
    (64, 3072, 1536): 45,
    (256, 2880, 512): 78,
}
RANKED_SHAPES: dict[Shape, int] = {
    (4, 2880, 512): 4565,
    (16, 2112, 7168): 15,
    (32, 4096, 512): 457,
    (32, 2880, 512): 54,
    (64, 7168, 2048): 687,
    (256, 3072, 1536): 7856,
}

GFX950: dict[Shape, Entry] = {}

SM90: dict[Shape, Entry] = {}

PINNED: dict[str, dict[Shape, Entry]] = {"gfx950": GFX950, "sm90": SM90}
