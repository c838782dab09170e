"""What a `TransactionalStore` does with the loaded states. The Lua files mirror it."""
