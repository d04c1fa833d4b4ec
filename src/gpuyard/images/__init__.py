"""Which image suits a card, and moving images between sites."""
