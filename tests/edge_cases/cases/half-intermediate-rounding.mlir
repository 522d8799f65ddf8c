// Every bf16 or f16 operation must round its own result, so the error term of a narrow addition is non-zero
// and an f16 product can overflow midway.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<45xf32>, %arg1: tensor<45xf32>, %arg2: tensor<45xf16>) -> (tensor<45xf32> {jax.result_info = "result[0]"}, tensor<45xf32> {jax.result_info = "result[1]"}, tensor<45xf32> {jax.result_info = "result[2]"}, tensor<45xf32> {jax.result_info = "result[3]"}) {
    %0 = stablehlo.convert %arg0 : (tensor<45xf32>) -> tensor<45xbf16>
    %1 = stablehlo.convert %arg1 : (tensor<45xf32>) -> tensor<45xbf16>
    %2 = stablehlo.convert %arg0 : (tensor<45xf32>) -> tensor<45xf16>
    %3 = stablehlo.convert %arg1 : (tensor<45xf32>) -> tensor<45xf16>
    %4 = stablehlo.add %0, %1 : tensor<45xbf16>
    %5 = stablehlo.subtract %4, %0 : tensor<45xbf16>
    %6 = stablehlo.subtract %1, %5 : tensor<45xbf16>
    %7 = stablehlo.add %2, %3 : tensor<45xf16>
    %8 = stablehlo.subtract %7, %2 : tensor<45xf16>
    %9 = stablehlo.subtract %3, %8 : tensor<45xf16>
    %10 = stablehlo.multiply %0, %1 : tensor<45xbf16>
    %11 = stablehlo.add %10, %0 : tensor<45xbf16>
    %12 = stablehlo.multiply %arg2, %arg2 : tensor<45xf16>
    %13 = stablehlo.divide %12, %arg2 : tensor<45xf16>
    %14 = stablehlo.convert %6 : (tensor<45xbf16>) -> tensor<45xf32>
    %15 = stablehlo.convert %9 : (tensor<45xf16>) -> tensor<45xf32>
    %16 = stablehlo.convert %11 : (tensor<45xbf16>) -> tensor<45xf32>
    %17 = stablehlo.convert %13 : (tensor<45xf16>) -> tensor<45xf32>
    return %14, %15, %16, %17 : tensor<45xf32>, tensor<45xf32>, tensor<45xf32>, tensor<45xf32>
  }
}
