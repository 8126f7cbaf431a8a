"""Model folders: finding, staging and starting them, and the weights that go with them."""
