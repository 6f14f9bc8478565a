// Squared distances between two sets of points in linalg. One module serves any number of points:
//   irflow run samples/distances.mlir --input 2x3xf32=0,0,0,1,1,1 --input 1x3xf32=1,2,3
func.func @main(%a: tensor<?x3xf32>, %b: tensor<?x3xf32>) -> tensor<?x?xf32> {
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %a, %first : tensor<?x3xf32>
  %columns = tensor.dim %b, %first : tensor<?x3xf32>
  %empty = tensor.empty(%rows, %columns) : tensor<?x?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x?xf32>) -> tensor<?x?xf32>
  %result = linalg.generic {
    indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>],
    iterator_types = ["parallel", "parallel", "reduction"]
  } ins(%a, %b : tensor<?x3xf32>, tensor<?x3xf32>) outs(%zeros : tensor<?x?xf32>) {
  ^bb0(%x: f32, %y: f32, %total: f32):
    %gap = arith.subf %x, %y : f32
    %square = arith.mulf %gap, %gap : f32
    %sum = arith.addf %total, %square : f32
    linalg.yield %sum : f32
  } -> tensor<?x?xf32>
  return %result : tensor<?x?xf32>
}
