"""From token ids and pixels to tokens: the loop, and the process that a server runs it in."""
