"""Runs and their journals. Nothing here knows of models or prompts.

`entries` is what is stored, `history` is what the entries add up to, and `journal` adds to them. A `Target` is driven
by `driver`; its code makes calls through `perform`, which consults `replay` for what was recorded and `order` for
when to go on.
"""
