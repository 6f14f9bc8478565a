"""Small programs for the tests of the interface."""

ADD = """
func.func @main(%x: tensor<2x2xf32>, %y: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %sum = stablehlo.add %x, %y : tensor<2x2xf32>
  return %sum : tensor<2x2xf32>
}
"""

INNER_F64 = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %wide = stablehlo.convert %x : (tensor<4xf32>) -> tensor<4xf64>
  %square = stablehlo.multiply %wide, %wide : tensor<4xf64>
  %narrow = stablehlo.convert %square : (tensor<4xf64>) -> tensor<4xf32>
  return %narrow : tensor<4xf32>
}
"""


def doubling(type_):
    return f"""
    func.func @main(%x: tensor<{type_}>) -> tensor<{type_}> {{
      %twice = stablehlo.add %x, %x : tensor<{type_}>
      return %twice : tensor<{type_}>
    }}"""
