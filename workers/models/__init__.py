"""Getting, loading and running a model, and turning chats into its tokens."""
