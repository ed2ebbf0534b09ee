"""How each kind of target is stored, follows a transform and enters a batch. `registry.py` lists the kinds."""
