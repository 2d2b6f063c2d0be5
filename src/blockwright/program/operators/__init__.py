"""The operators. Each is one class, with its shape rule, its NumPy reference and its lowering.

Start with `graph.Operator`, and then `views.py`, which has the simplest. To add an operator, write
its class in a new file and import it here: the parser then knows it by its `name`. A new
elementwise function is one line of `elementwise.FUNCTIONS`. For `to_module` to run an operator, it
also needs a line in `exporter/in_torch.py`.
"""

from blockwright.program.graph import Operator
from blockwright.program.operators.attention import Attention as Attention
from blockwright.program.operators.attention import BFloat16Attention as BFloat16Attention
from blockwright.program.operators.attention import IntegerAttention as IntegerAttention
from blockwright.program.operators.biased_attention import BiasedAttention as BiasedAttention
from blockwright.program.operators.control import Cond as Cond
from blockwright.program.operators.control import While as While
from blockwright.program.operators.custom import Custom as Custom
from blockwright.program.operators.elementwise import Elementwise as Elementwise
from blockwright.program.operators.fused import Fused as Fused
from blockwright.program.operators.gather import Gather as Gather
from blockwright.program.operators.integer import IntegerConv as IntegerConv
from blockwright.program.operators.integer import IntegerLinear as IntegerLinear
from blockwright.program.operators.joins import Concat as Concat
from blockwright.program.operators.joins import Pad as Pad
from blockwright.program.operators.matmul import MatMul as MatMul
from blockwright.program.operators.paged import PagedAttention as PagedAttention
from blockwright.program.operators.paged import StorePages as StorePages
from blockwright.program.operators.products import BFloat16Linear as BFloat16Linear
from blockwright.program.operators.products import Conv as Conv
from blockwright.program.operators.products import Linear as Linear
from blockwright.program.operators.reductions import CumSum as CumSum
from blockwright.program.operators.reductions import Reduce as Reduce
from blockwright.program.operators.routed import RoutedBFloat16Linear as RoutedBFloat16Linear
from blockwright.program.operators.routed import RoutedIntegerLinear as RoutedIntegerLinear
from blockwright.program.operators.routed import RoutedLinear as RoutedLinear
from blockwright.program.operators.scan import Scan as Scan
from blockwright.program.operators.scatter import Scatter as Scatter
from blockwright.program.operators.sort import Sort as Sort
from blockwright.program.operators.sources import Iota as Iota
from blockwright.program.operators.sources import SizeOf as SizeOf
from blockwright.program.operators.sparse_conv import SparseConv as SparseConv
from blockwright.program.operators.views import Expand as Expand
from blockwright.program.operators.views import Reshape as Reshape
from blockwright.program.operators.views import Slice as Slice
from blockwright.program.operators.views import Transpose as Transpose
from blockwright.program.operators.windows import Unfold as Unfold


def _descendants(base: type[Operator]) -> list[type[Operator]]:
    return [cls for child in base.__subclasses__() for cls in (child, *_descendants(child))]


BY_NAME = {name: cls for cls in _descendants(Operator) for name in cls.names()}
"""The class of each operator that a program's text can name."""
