// The transformer block of demo.py, as JAX prints it:
//   irflow run samples/transformer_block.mlir --check
module @jit_block attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<128x384xf32>, %arg1: tensor<384x1152xf32>, %arg2: tensor<384x384xf32>, %arg3: tensor<384x1536xf32>, %arg4: tensor<1536x384xf32>) -> (tensor<128x384xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<128x384xf32>, tensor<384x1152xf32>) -> tensor<128x1152xf32>
    %1 = stablehlo.slice %0 [0:128, 0:384] : (tensor<128x1152xf32>) -> tensor<128x384xf32>
    %2 = stablehlo.slice %0 [0:128, 384:768] : (tensor<128x1152xf32>) -> tensor<128x384xf32>
    %3 = stablehlo.slice %0 [0:128, 768:1152] : (tensor<128x1152xf32>) -> tensor<128x384xf32>
    %4 = stablehlo.reshape %1 : (tensor<128x384xf32>) -> tensor<128x12x32xf32>
    %5 = stablehlo.reshape %2 : (tensor<128x384xf32>) -> tensor<128x12x32xf32>
    %6 = stablehlo.reshape %3 : (tensor<128x384xf32>) -> tensor<128x12x32xf32>
    %7 = stablehlo.dot_general %4, %5, batching_dims = [1] x [1], contracting_dims = [2] x [2], precision = [DEFAULT, DEFAULT] : (tensor<128x12x32xf32>, tensor<128x12x32xf32>) -> tensor<12x128x128xf32>
    %cst = stablehlo.constant dense<0.176776692> : tensor<f32>
    %8 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<12x128x128xf32>
    %9 = stablehlo.multiply %7, %8 : tensor<12x128x128xf32>
    %cst_0 = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %10 = stablehlo.reduce(%9 init: %cst_0) applies stablehlo.maximum across dimensions = [2] : (tensor<12x128x128xf32>, tensor<f32>) -> tensor<12x128xf32>
    %cst_1 = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %11 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<12x128xf32>
    %12 = stablehlo.maximum %11, %10 : tensor<12x128xf32>
    %13 = stablehlo.broadcast_in_dim %12, dims = [0, 1] : (tensor<12x128xf32>) -> tensor<12x128x1xf32>
    %14 = stablehlo.broadcast_in_dim %13, dims = [0, 1, 2] : (tensor<12x128x1xf32>) -> tensor<12x128x128xf32>
    %15 = stablehlo.subtract %9, %14 : tensor<12x128x128xf32>
    %16 = stablehlo.exponential %15 : tensor<12x128x128xf32>
    %cst_2 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %17 = stablehlo.reduce(%16 init: %cst_2) applies stablehlo.add across dimensions = [2] : (tensor<12x128x128xf32>, tensor<f32>) -> tensor<12x128xf32>
    %18 = stablehlo.broadcast_in_dim %17, dims = [0, 1] : (tensor<12x128xf32>) -> tensor<12x128x1xf32>
    %19 = stablehlo.broadcast_in_dim %18, dims = [0, 1, 2] : (tensor<12x128x1xf32>) -> tensor<12x128x128xf32>
    %20 = stablehlo.divide %16, %19 : tensor<12x128x128xf32>
    %21 = stablehlo.dot_general %6, %20, batching_dims = [1] x [0], contracting_dims = [0] x [2], precision = [DEFAULT, DEFAULT] : (tensor<128x12x32xf32>, tensor<12x128x128xf32>) -> tensor<12x32x128xf32>
    %22 = stablehlo.transpose %21, dims = [2, 0, 1] : (tensor<12x32x128xf32>) -> tensor<128x12x32xf32>
    %23 = stablehlo.reshape %22 : (tensor<128x12x32xf32>) -> tensor<128x384xf32>
    %24 = stablehlo.dot_general %23, %arg2, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<128x384xf32>, tensor<384x384xf32>) -> tensor<128x384xf32>
    %25 = stablehlo.add %arg0, %24 : tensor<128x384xf32>
    %cst_3 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %26 = stablehlo.reduce(%25 init: %cst_3) applies stablehlo.add across dimensions = [1] : (tensor<128x384xf32>, tensor<f32>) -> tensor<128xf32>
    %27 = stablehlo.broadcast_in_dim %26, dims = [0] : (tensor<128xf32>) -> tensor<128x1xf32>
    %cst_4 = stablehlo.constant dense<3.840000e+02> : tensor<f32>
    %28 = stablehlo.broadcast_in_dim %cst_4, dims = [] : (tensor<f32>) -> tensor<128x1xf32>
    %29 = stablehlo.divide %27, %28 : tensor<128x1xf32>
    %30 = stablehlo.broadcast_in_dim %29, dims = [0, 1] : (tensor<128x1xf32>) -> tensor<128x384xf32>
    %31 = stablehlo.subtract %25, %30 : tensor<128x384xf32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %32 = call @_var(%25, %c) : (tensor<128x384xf32>, tensor<i32>) -> tensor<128x1xf32>
    %cst_5 = stablehlo.constant dense<9.99999974E-6> : tensor<f32>
    %33 = stablehlo.broadcast_in_dim %cst_5, dims = [] : (tensor<f32>) -> tensor<128x1xf32>
    %34 = stablehlo.add %32, %33 : tensor<128x1xf32>
    %35 = stablehlo.rsqrt %34 : tensor<128x1xf32>
    %36 = stablehlo.broadcast_in_dim %35, dims = [0, 1] : (tensor<128x1xf32>) -> tensor<128x384xf32>
    %37 = stablehlo.multiply %31, %36 : tensor<128x384xf32>
    %38 = stablehlo.dot_general %37, %arg3, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<128x384xf32>, tensor<384x1536xf32>) -> tensor<128x1536xf32>
    %39 = stablehlo.multiply %38, %38 : tensor<128x1536xf32>
    %40 = stablehlo.multiply %39, %38 : tensor<128x1536xf32>
    %cst_6 = stablehlo.constant dense<4.471500e-02> : tensor<f32>
    %41 = stablehlo.broadcast_in_dim %cst_6, dims = [] : (tensor<f32>) -> tensor<128x1536xf32>
    %42 = stablehlo.multiply %41, %40 : tensor<128x1536xf32>
    %43 = stablehlo.add %38, %42 : tensor<128x1536xf32>
    %cst_7 = stablehlo.constant dense<0.797884583> : tensor<f32>
    %44 = stablehlo.broadcast_in_dim %cst_7, dims = [] : (tensor<f32>) -> tensor<128x1536xf32>
    %45 = stablehlo.multiply %44, %43 : tensor<128x1536xf32>
    %46 = stablehlo.tanh %45 : tensor<128x1536xf32>
    %cst_8 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %47 = stablehlo.broadcast_in_dim %cst_8, dims = [] : (tensor<f32>) -> tensor<128x1536xf32>
    %48 = stablehlo.add %47, %46 : tensor<128x1536xf32>
    %cst_9 = stablehlo.constant dense<5.000000e-01> : tensor<f32>
    %49 = stablehlo.broadcast_in_dim %cst_9, dims = [] : (tensor<f32>) -> tensor<128x1536xf32>
    %50 = stablehlo.multiply %49, %48 : tensor<128x1536xf32>
    %51 = stablehlo.multiply %38, %50 : tensor<128x1536xf32>
    %52 = stablehlo.dot_general %51, %arg4, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<128x1536xf32>, tensor<1536x384xf32>) -> tensor<128x384xf32>
    %53 = stablehlo.add %37, %52 : tensor<128x384xf32>
    %cst_10 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %54 = stablehlo.reduce(%53 init: %cst_10) applies stablehlo.add across dimensions = [1] : (tensor<128x384xf32>, tensor<f32>) -> tensor<128xf32>
    %55 = stablehlo.broadcast_in_dim %54, dims = [0] : (tensor<128xf32>) -> tensor<128x1xf32>
    %cst_11 = stablehlo.constant dense<3.840000e+02> : tensor<f32>
    %56 = stablehlo.broadcast_in_dim %cst_11, dims = [] : (tensor<f32>) -> tensor<128x1xf32>
    %57 = stablehlo.divide %55, %56 : tensor<128x1xf32>
    %58 = stablehlo.broadcast_in_dim %57, dims = [0, 1] : (tensor<128x1xf32>) -> tensor<128x384xf32>
    %59 = stablehlo.subtract %53, %58 : tensor<128x384xf32>
    %c_12 = stablehlo.constant dense<0> : tensor<i32>
    %60 = call @_var(%53, %c_12) : (tensor<128x384xf32>, tensor<i32>) -> tensor<128x1xf32>
    %cst_13 = stablehlo.constant dense<9.99999974E-6> : tensor<f32>
    %61 = stablehlo.broadcast_in_dim %cst_13, dims = [] : (tensor<f32>) -> tensor<128x1xf32>
    %62 = stablehlo.add %60, %61 : tensor<128x1xf32>
    %63 = stablehlo.rsqrt %62 : tensor<128x1xf32>
    %64 = stablehlo.broadcast_in_dim %63, dims = [0, 1] : (tensor<128x1xf32>) -> tensor<128x384xf32>
    %65 = stablehlo.multiply %59, %64 : tensor<128x384xf32>
    return %65 : tensor<128x384xf32>
  }
  func.func private @_var(%arg0: tensor<128x384xf32>, %arg1: tensor<i32>) -> tensor<128x1xf32> {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.reduce(%arg0 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<128x384xf32>, tensor<f32>) -> tensor<128xf32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [0] : (tensor<128xf32>) -> tensor<128x1xf32>
    %cst_0 = stablehlo.constant dense<3.840000e+02> : tensor<f32>
    %2 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<128x1xf32>
    %3 = stablehlo.divide %1, %2 : tensor<128x1xf32>
    %4 = stablehlo.broadcast_in_dim %3, dims = [0, 1] : (tensor<128x1xf32>) -> tensor<128x384xf32>
    %5 = stablehlo.subtract %arg0, %4 : tensor<128x384xf32>
    %6 = chlo.square %5 : tensor<128x384xf32> -> tensor<128x384xf32>
    %7 = stablehlo.convert %arg1 : (tensor<i32>) -> tensor<f32>
    %cst_1 = stablehlo.constant dense<3.840000e+02> : tensor<f32>
    %8 = stablehlo.subtract %cst_1, %7 : tensor<f32>
    %cst_2 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %9 = stablehlo.reduce(%6 init: %cst_2) applies stablehlo.add across dimensions = [1] : (tensor<128x384xf32>, tensor<f32>) -> tensor<128xf32>
    %10 = stablehlo.broadcast_in_dim %9, dims = [0] : (tensor<128xf32>) -> tensor<128x1xf32>
    %11 = stablehlo.broadcast_in_dim %8, dims = [] : (tensor<f32>) -> tensor<128x1xf32>
    %12 = stablehlo.divide %10, %11 : tensor<128x1xf32>
    %cst_3 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %13 = stablehlo.compare GT, %8, %cst_3, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
    %cst_4 = stablehlo.constant dense<0x7FC00000> : tensor<f32>
    %14 = call @_where(%13, %12, %cst_4) : (tensor<i1>, tensor<128x1xf32>, tensor<f32>) -> tensor<128x1xf32>
    return %14 : tensor<128x1xf32>
  }
  func.func private @_where(%arg0: tensor<i1>, %arg1: tensor<128x1xf32>, %arg2: tensor<f32>) -> tensor<128x1xf32> {
    %0 = stablehlo.convert %arg2 : tensor<f32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<f32>) -> tensor<128x1xf32>
    %2 = stablehlo.select %arg0, %arg1, %1 : tensor<i1>, tensor<128x1xf32>
    return %2 : tensor<128x1xf32>
  }
}
