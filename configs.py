"""The leaderboard's shapes, and the kernel and tile pinned for each on gfx950.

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

# True keeps gfx950 on the plain tl.dot_scaled GEMM for every shape, with GFX950_PLAIN in place of GFX950_GLUON.
GFX950_USE_PLAIN = False

# fmt: off
# Chosen by the emulator's estimate. Not timed on an MI355X.
COALESCED: Entry = {"kernel": "shared_rows", "group_lanes": 2}
GFX950_GLUON: dict[Shape, Entry] = {
    (4, 2880, 512):    {**COALESCED, "block_m": 16, "block_n": 32, "block_k": 512, "k_warps": 4},
    (16, 2112, 7168):  {**COALESCED, "block_m": 16, "block_n": 64, "block_k": 1024, "k_warps": 4, "split_k": 7},
    (32, 4096, 512):   {**COALESCED, "block_m": 16, "block_n": 64, "block_k": 512, "k_warps": 4},
    (32, 2880, 512):   {**COALESCED, "block_m": 16, "block_n": 32, "block_k": 512, "k_warps": 4},
    (64, 7168, 2048):  {**COALESCED, "block_m": 16, "block_n": 112, "block_k": 2048, "warps": 8, "interleave": True},
    (256, 3072, 1536): {**COALESCED, "block_m": 32, "block_n": 96, "block_k": 1536, "warps": 8, "k_warps": 2,
                        "interleave": True},
}

# The tiles of a public entry that ranked on an MI355X (ihamzazam/amd-mi355x-kernels).
GFX950_PLAIN: dict[Shape, Entry] = {
    (4, 2880, 512):    {"kernel": "dot_scaled", "block_m": 4, "block_n": 128, "block_k": 256, "waves_per_eu": 1},
    (16, 2112, 7168):  {"kernel": "dot_scaled", "block_m": 16, "block_n": 128, "block_k": 512,
                        "split_k": 14, "b_cache": ".cg", "waves_per_eu": 3},
    (32, 4096, 512):   {"kernel": "dot_scaled", "block_m": 16, "block_n": 32, "block_k": 256,
                        "stages": 3, "b_cache": ".cg", "waves_per_eu": 3},
    (32, 2880, 512):   {"kernel": "dot_scaled", "block_m": 8, "block_n": 128, "block_k": 256, "waves_per_eu": 2},
    (64, 7168, 2048):  {"kernel": "dot_scaled", "block_m": 16, "block_n": 128, "block_k": 256,
                        "b_cache": ".cg", "waves_per_eu": 2},
    (256, 3072, 1536): {"kernel": "dot_scaled", "block_m": 16, "block_n": 256, "block_k": 512,
                        "warps": 8, "waves_per_eu": 2},
}
# fmt: on

GFX950 = GFX950_PLAIN if GFX950_USE_PLAIN else GFX950_GLUON
