"""From a live object to a named tree.

`graph` visits what pickle would visit, `counting` gets the exact total, `naming` gives each
object the path a user would type, and `freezing` turns the result into plain data.
"""
