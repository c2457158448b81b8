"""Renders the example cards from their results."""

import json
from pathlib import Path

from hf_vlmask.hub.cards import render_card

for path in Path(__file__).parent.glob("*/result.json"):
    path.with_name("README.md").write_text(render_card(json.loads(path.read_text()), path.parent.name))
