"""The folders that the replaced scripts wrote. Each finder looks at one folder of a Tree."""
