// Float32 sums of millions of positive terms along the inner or outer axis must stay accurate (the spec
// leaves the order open; this expects tree-like accuracy, as XLA gives).
// rtol=0.0001 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2xf32>) -> (tensor<f32> {jax.result_info = "result[0]"}, tensor<4xf32> {jax.result_info = "result[1]"}, tensor<2xf32> {jax.result_info = "result[2]"}) {
    %0 = stablehlo.slice %arg0 [0:1] : (tensor<2xf32>) -> tensor<1xf32>
    %1 = stablehlo.reshape %0 : (tensor<1xf32>) -> tensor<f32>
    %2 = stablehlo.slice %arg0 [1:2] : (tensor<2xf32>) -> tensor<1xf32>
    %3 = stablehlo.reshape %2 : (tensor<1xf32>) -> tensor<f32>
    %4 = stablehlo.iota dim = 0 : tensor<16777216xi32>
    %c = stablehlo.constant dense<3> : tensor<i32>
    %5 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<16777216xi32>
    %6 = stablehlo.and %4, %5 : tensor<16777216xi32>
    %7 = stablehlo.convert %6 : (tensor<16777216xi32>) -> tensor<16777216xf32>
    %8 = stablehlo.broadcast_in_dim %3, dims = [] : (tensor<f32>) -> tensor<16777216xf32>
    %9 = stablehlo.multiply %8, %7 : tensor<16777216xf32>
    %10 = stablehlo.broadcast_in_dim %1, dims = [] : (tensor<f32>) -> tensor<16777216xf32>
    %11 = stablehlo.add %10, %9 : tensor<16777216xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %12 = stablehlo.reduce(%11 init: %cst) applies stablehlo.add across dimensions = [0] : (tensor<16777216xf32>, tensor<f32>) -> tensor<f32>
    %13 = stablehlo.slice %arg0 [0:1] : (tensor<2xf32>) -> tensor<1xf32>
    %14 = stablehlo.reshape %13 : (tensor<1xf32>) -> tensor<f32>
    %15 = stablehlo.slice %arg0 [1:2] : (tensor<2xf32>) -> tensor<1xf32>
    %16 = stablehlo.reshape %15 : (tensor<1xf32>) -> tensor<f32>
    %17 = stablehlo.iota dim = 1 : tensor<2097152x4xi32>
    %c_0 = stablehlo.constant dense<3> : tensor<i32>
    %18 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<2097152x4xi32>
    %19 = stablehlo.and %17, %18 : tensor<2097152x4xi32>
    %20 = stablehlo.convert %19 : (tensor<2097152x4xi32>) -> tensor<2097152x4xf32>
    %21 = stablehlo.broadcast_in_dim %16, dims = [] : (tensor<f32>) -> tensor<2097152x4xf32>
    %22 = stablehlo.multiply %21, %20 : tensor<2097152x4xf32>
    %23 = stablehlo.broadcast_in_dim %14, dims = [] : (tensor<f32>) -> tensor<2097152x4xf32>
    %24 = stablehlo.add %23, %22 : tensor<2097152x4xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %25 = stablehlo.reduce(%24 init: %cst_1) applies stablehlo.add across dimensions = [0] : (tensor<2097152x4xf32>, tensor<f32>) -> tensor<4xf32>
    %26 = stablehlo.slice %arg0 [0:1] : (tensor<2xf32>) -> tensor<1xf32>
    %27 = stablehlo.reshape %26 : (tensor<1xf32>) -> tensor<f32>
    %28 = stablehlo.slice %arg0 [1:2] : (tensor<2xf32>) -> tensor<1xf32>
    %29 = stablehlo.reshape %28 : (tensor<1xf32>) -> tensor<f32>
    %30 = stablehlo.iota dim = 1 : tensor<2x4194304xi32>
    %c_2 = stablehlo.constant dense<3> : tensor<i32>
    %31 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<2x4194304xi32>
    %32 = stablehlo.and %30, %31 : tensor<2x4194304xi32>
    %33 = stablehlo.convert %32 : (tensor<2x4194304xi32>) -> tensor<2x4194304xf32>
    %34 = stablehlo.broadcast_in_dim %29, dims = [] : (tensor<f32>) -> tensor<2x4194304xf32>
    %35 = stablehlo.multiply %34, %33 : tensor<2x4194304xf32>
    %36 = stablehlo.broadcast_in_dim %27, dims = [] : (tensor<f32>) -> tensor<2x4194304xf32>
    %37 = stablehlo.add %36, %35 : tensor<2x4194304xf32>
    %cst_3 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %38 = stablehlo.reduce(%37 init: %cst_3) applies stablehlo.add across dimensions = [1] : (tensor<2x4194304xf32>, tensor<f32>) -> tensor<2xf32>
    return %12, %25, %38 : tensor<f32>, tensor<4xf32>, tensor<2xf32>
  }
}
