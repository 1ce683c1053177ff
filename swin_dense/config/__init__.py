"""Loading, walking and editing configs.

Each edit goes by upstream's keys and type names, so users' own configs take the same options as
the shipped ones.
"""
