// Huge arrays built only from constants and iotas, of which little is used, must not be evaluated element
// by element or stored at compile time.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<i32>, %arg1: tensor<f32>) -> (tensor<2x3xi32> {jax.result_info = "result[0]"}, tensor<2x3xf32> {jax.result_info = "result[1]"}, tensor<16xf32> {jax.result_info = "result[2]"}) {
    %0 = stablehlo.iota dim = 0 : tensor<8192x8192xi32>
    %c = stablehlo.constant dense<3> : tensor<i32>
    %1 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<8192x8192xi32>
    %2 = stablehlo.multiply %0, %1 : tensor<8192x8192xi32>
    %3 = stablehlo.iota dim = 1 : tensor<8192x8192xi32>
    %4 = stablehlo.add %2, %3 : tensor<8192x8192xi32>
    %cst = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %5 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<1024x1024xf32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %6 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<f32>
    %7 = "stablehlo.reduce_window"(%5, %6) <{base_dilations = array<i64: 1, 1>, padding = dense<1> : tensor<2x2xi64>, window_dilations = array<i64: 1, 1>, window_dimensions = array<i64: 3, 3>, window_strides = array<i64: 1, 1>}> ({
    ^bb0(%arg2: tensor<f32>, %arg3: tensor<f32>):
      %24 = stablehlo.add %arg2, %arg3 : tensor<f32>
      stablehlo.return %24 : tensor<f32>
    }) : (tensor<1024x1024xf32>, tensor<f32>) -> tensor<1024x1024xf32>
    %8 = stablehlo.dynamic_slice %4, %arg0, %arg0, sizes = [2, 3] : (tensor<8192x8192xi32>, tensor<i32>, tensor<i32>) -> tensor<2x3xi32>
    %c_1 = stablehlo.constant dense<0> : tensor<i32>
    %9 = stablehlo.dynamic_slice %7, %c_1, %arg0, sizes = [2, 3] : (tensor<1024x1024xf32>, tensor<i32>, tensor<i32>) -> tensor<2x3xf32>
    %10 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<f32>) -> tensor<2x3xf32>
    %11 = stablehlo.multiply %9, %10 : tensor<2x3xf32>
    %cst_2 = stablehlo.constant dense<2.000000e+00> : tensor<f32>
    %12 = stablehlo.broadcast_in_dim %cst_2, dims = [] : (tensor<f32>) -> tensor<50000x16x8xf32>
    %cst_3 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %13 = stablehlo.reduce(%12 init: %cst_3) applies stablehlo.add across dimensions = [2] : (tensor<50000x16x8xf32>, tensor<f32>) -> tensor<50000x16xf32>
    %c_4 = stablehlo.constant dense<0> : tensor<i32>
    %14 = stablehlo.compare LT, %arg0, %c_4, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %c_5 = stablehlo.constant dense<50000> : tensor<i32>
    %15 = stablehlo.add %arg0, %c_5 : tensor<i32>
    %16 = stablehlo.select %14, %15, %arg0 : tensor<i1>, tensor<i32>
    %c_6 = stablehlo.constant dense<0> : tensor<i32>
    %c_7 = stablehlo.constant dense<0> : tensor<i32>
    %17 = stablehlo.compare LT, %c_6, %c_7, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %c_8 = stablehlo.constant dense<0> : tensor<i32>
    %c_9 = stablehlo.constant dense<16> : tensor<i32>
    %18 = stablehlo.add %c_8, %c_9 : tensor<i32>
    %c_10 = stablehlo.constant dense<0> : tensor<i32>
    %19 = stablehlo.select %17, %18, %c_10 : tensor<i1>, tensor<i32>
    %20 = stablehlo.dynamic_slice %13, %16, %19, sizes = [1, 16] : (tensor<50000x16xf32>, tensor<i32>, tensor<i32>) -> tensor<1x16xf32>
    %21 = stablehlo.reshape %20 : (tensor<1x16xf32>) -> tensor<16xf32>
    %22 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<f32>) -> tensor<16xf32>
    %23 = stablehlo.multiply %21, %22 : tensor<16xf32>
    return %8, %11, %23 : tensor<2x3xi32>, tensor<2x3xf32>, tensor<16xf32>
  }
}
