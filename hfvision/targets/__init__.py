"""How each kind of target is stored, follows a transform and enters a batch. `table.py` lists the kinds."""
