"""The seller's pages in the console: a module for each area. `menu` joins them."""

from pathlib import Path

TEMPLATES = Path(__file__).with_name("templates")
