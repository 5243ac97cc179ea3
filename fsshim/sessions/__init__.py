"""Files that a native library keeps open, on top of staging and locks."""
