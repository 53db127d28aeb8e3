"""Values that the codec holds under a tag.

`leaves` tags those of torch and NumPy, paths and namespaces, and builds them again. `objects` describes ordinary
objects, such as dataclasses and enums, by a type's name and its data. Nothing is pickled: an object that may be more
than its data gets no description, and so is refused. A saved name never leads to an import.
"""
