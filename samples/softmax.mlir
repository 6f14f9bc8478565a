// Softmax over each row. Both reductions and the division fuse into one dispatch:
//   irflow inspect samples/softmax.mlir
func.func @main(%x: tensor<256x1000xf32>) -> tensor<256x1000xf32> {
  %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %peak = stablehlo.reduce(%x init: %lowest) applies stablehlo.maximum across dimensions = [1] : (tensor<256x1000xf32>, tensor<f32>) -> tensor<256xf32>
  %peaks = stablehlo.broadcast_in_dim %peak, dims = [0] : (tensor<256xf32>) -> tensor<256x1000xf32>
  %shifted = stablehlo.subtract %x, %peaks : tensor<256x1000xf32>
  %powers = stablehlo.exponential %shifted : tensor<256x1000xf32>
  %total = stablehlo.reduce(%powers init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<256x1000xf32>, tensor<f32>) -> tensor<256xf32>
  %totals = stablehlo.broadcast_in_dim %total, dims = [0] : (tensor<256xf32>) -> tensor<256x1000xf32>
  %result = stablehlo.divide %powers, %totals : tensor<256x1000xf32>
  return %result : tensor<256x1000xf32>
}
