raise ImportError("like the real one, this imports what only training needs")
