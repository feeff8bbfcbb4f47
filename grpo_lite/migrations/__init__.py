"""Opening runs that earlier releases stored. It leaves runs of the present format as they are, and must not change.

A recipe key's value in older runs is declared beside the key, in `recipe/schema.py`.
"""
