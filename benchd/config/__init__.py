"""YAML and flags to frozen, validated structs."""
