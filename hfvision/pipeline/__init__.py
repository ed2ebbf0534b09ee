"""What every transform is built on: its base class, its context, users' functions and an item's history."""
