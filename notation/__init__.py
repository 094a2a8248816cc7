"""Reading an answer as people and models write it. Nothing here does algebra."""
