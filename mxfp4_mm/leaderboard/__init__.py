"""The four leaderboard files, linked from the repository root so that the wheel carries them."""
