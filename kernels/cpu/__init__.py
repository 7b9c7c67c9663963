"""Our C++, and the launches that call it."""
