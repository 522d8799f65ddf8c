// A stable sort must keep equal keys in input order (both zeros equal, NaNs of either sign last), also when
// descending, on the outer axis and with two keys.
// rtol=0.0 atol=0.0 signed_zero=true
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<531xf32>, %arg1: tensor<211x3xi32>, %arg2: tensor<211x3xui32>) -> (tensor<531xi64> {jax.result_info = "result[0]"}, tensor<531xf32> {jax.result_info = "result[1]"}, tensor<211x3xi64> {jax.result_info = "result[2]"}, tensor<211x3xi32> {jax.result_info = "result[3]"}) {
    %0 = stablehlo.iota dim = 0 : tensor<211x3xi32>
    %1 = call @argsort(%arg0) : (tensor<531xf32>) -> tensor<531xi64>
    %2 = call @sort(%arg0) : (tensor<531xf32>) -> tensor<531xf32>
    %3 = call @argsort_0(%arg1) : (tensor<211x3xi32>) -> tensor<211x3xi64>
    %4:3 = "stablehlo.sort"(%arg1, %arg2, %0) <{dimension = 0 : i64, is_stable = true}> ({
    ^bb0(%arg3: tensor<i32>, %arg4: tensor<i32>, %arg5: tensor<ui32>, %arg6: tensor<ui32>, %arg7: tensor<i32>, %arg8: tensor<i32>):
      %5 = stablehlo.compare LT, %arg5, %arg6, UNSIGNED : (tensor<ui32>, tensor<ui32>) -> tensor<i1>
      %6 = stablehlo.compare LT, %arg3, %arg4, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %7 = stablehlo.compare EQ, %arg3, %arg4, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %8 = stablehlo.and %7, %5 : tensor<i1>
      %9 = stablehlo.or %6, %8 : tensor<i1>
      stablehlo.return %9 : tensor<i1>
    }) : (tensor<211x3xi32>, tensor<211x3xui32>, tensor<211x3xi32>) -> (tensor<211x3xi32>, tensor<211x3xui32>, tensor<211x3xi32>)
    return %1, %2, %3, %4#2 : tensor<531xi64>, tensor<531xf32>, tensor<211x3xi64>, tensor<211x3xi32>
  }
  func.func private @argsort(%arg0: tensor<531xf32>) -> tensor<531xi64> {
    %0 = stablehlo.iota dim = 0 : tensor<531xi64>
    %1:2 = "stablehlo.sort"(%arg0, %0) <{dimension = 0 : i64, is_stable = true}> ({
    ^bb0(%arg1: tensor<f32>, %arg2: tensor<f32>, %arg3: tensor<i64>, %arg4: tensor<i64>):
      %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %2 = stablehlo.compare EQ, %arg1, %cst, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %3 = stablehlo.select %2, %cst_0, %arg1 : tensor<i1>, tensor<f32>
      %4 = stablehlo.compare NE, %arg1, %arg1, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_1 = stablehlo.constant dense<0x7FC00000> : tensor<f32>
      %5 = stablehlo.select %4, %cst_1, %3 : tensor<i1>, tensor<f32>
      %cst_2 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %6 = stablehlo.compare EQ, %arg2, %cst_2, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_3 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %7 = stablehlo.select %6, %cst_3, %arg2 : tensor<i1>, tensor<f32>
      %8 = stablehlo.compare NE, %arg2, %arg2, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_4 = stablehlo.constant dense<0x7FC00000> : tensor<f32>
      %9 = stablehlo.select %8, %cst_4, %7 : tensor<i1>, tensor<f32>
      %10 = stablehlo.compare LT, %5, %9, TOTALORDER : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %10 : tensor<i1>
    }) : (tensor<531xf32>, tensor<531xi64>) -> (tensor<531xf32>, tensor<531xi64>)
    return %1#1 : tensor<531xi64>
  }
  func.func private @sort(%arg0: tensor<531xf32>) -> tensor<531xf32> {
    %0 = "stablehlo.sort"(%arg0) <{dimension = 0 : i64, is_stable = true}> ({
    ^bb0(%arg1: tensor<f32>, %arg2: tensor<f32>):
      %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %1 = stablehlo.compare EQ, %arg1, %cst, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %2 = stablehlo.select %1, %cst_0, %arg1 : tensor<i1>, tensor<f32>
      %3 = stablehlo.compare NE, %arg1, %arg1, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_1 = stablehlo.constant dense<0x7FC00000> : tensor<f32>
      %4 = stablehlo.select %3, %cst_1, %2 : tensor<i1>, tensor<f32>
      %cst_2 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %5 = stablehlo.compare EQ, %arg2, %cst_2, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_3 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
      %6 = stablehlo.select %5, %cst_3, %arg2 : tensor<i1>, tensor<f32>
      %7 = stablehlo.compare NE, %arg2, %arg2, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      %cst_4 = stablehlo.constant dense<0x7FC00000> : tensor<f32>
      %8 = stablehlo.select %7, %cst_4, %6 : tensor<i1>, tensor<f32>
      %9 = stablehlo.compare LT, %4, %8, TOTALORDER : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %9 : tensor<i1>
    }) : (tensor<531xf32>) -> tensor<531xf32>
    return %0 : tensor<531xf32>
  }
  func.func private @argsort_0(%arg0: tensor<211x3xi32>) -> tensor<211x3xi64> {
    %0 = stablehlo.iota dim = 0 : tensor<211x3xi64>
    %1 = stablehlo.reverse %arg0, dims = [0] : tensor<211x3xi32>
    %2 = stablehlo.reverse %0, dims = [0] : tensor<211x3xi64>
    %3:2 = "stablehlo.sort"(%1, %2) <{dimension = 0 : i64, is_stable = true}> ({
    ^bb0(%arg1: tensor<i32>, %arg2: tensor<i32>, %arg3: tensor<i64>, %arg4: tensor<i64>):
      %5 = stablehlo.compare LT, %arg1, %arg2, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %5 : tensor<i1>
    }) : (tensor<211x3xi32>, tensor<211x3xi64>) -> (tensor<211x3xi32>, tensor<211x3xi64>)
    %4 = stablehlo.reverse %3#1, dims = [0] : tensor<211x3xi64>
    return %4 : tensor<211x3xi64>
  }
}
