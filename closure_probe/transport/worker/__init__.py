"""The code that turns a parcel back into its object. Read `parcel.py` first.

It travels to workers by value, since they may lack this package. So these modules import this
package's functions, and never its modules, which would travel whole. The module of each such
function must be in `BY_VALUE`.
"""

from closure_probe.compat import torch_storages, torch_tensors
from closure_probe.transport.worker import loader, mapper, parcel

BY_VALUE = (loader, mapper, parcel, torch_storages, torch_tensors)
"""The modules that have to be pickled by value."""
