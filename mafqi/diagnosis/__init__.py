"""Is an env decomposable, and which mixer is sufficient? Nothing here reads a game's structure or its Q*."""
