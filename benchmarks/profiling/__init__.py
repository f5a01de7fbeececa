"""Speed measurements and resource estimates."""
