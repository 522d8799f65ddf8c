// Long bf16 and f16 sums and dot products must not stall in a narrow running total (accumulation is
// implementation-defined; this expects a wide or tree accumulator, as XLA gives).
// rtol=0.02 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<3x16384xf16>, %arg1: tensor<16384x2xf16>) -> (tensor<3xf32> {jax.result_info = "result[0]"}, tensor<3x2xf32> {jax.result_info = "result[1]"}, tensor<3xf32> {jax.result_info = "result[2]"}, tensor<3x2xf32> {jax.result_info = "result[3]"}) {
    %0 = stablehlo.convert %arg0 : (tensor<3x16384xf16>) -> tensor<3x16384xbf16>
    %1 = stablehlo.convert %arg1 : (tensor<16384x2xf16>) -> tensor<16384x2xbf16>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<bf16>
    %2 = stablehlo.reduce(%0 init: %cst) applies stablehlo.add across dimensions = [1] : (tensor<3x16384xbf16>, tensor<bf16>) -> tensor<3xbf16>
    %3 = stablehlo.dot_general %0, %1, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<3x16384xbf16>, tensor<16384x2xbf16>) -> tensor<3x2xbf16>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f16>
    %4 = stablehlo.reduce(%arg0 init: %cst_0) applies stablehlo.add across dimensions = [1] : (tensor<3x16384xf16>, tensor<f16>) -> tensor<3xf16>
    %5 = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<3x16384xf16>, tensor<16384x2xf16>) -> tensor<3x2xf16>
    %6 = stablehlo.convert %2 : (tensor<3xbf16>) -> tensor<3xf32>
    %7 = stablehlo.convert %3 : (tensor<3x2xbf16>) -> tensor<3x2xf32>
    %8 = stablehlo.convert %4 : (tensor<3xf16>) -> tensor<3xf32>
    %9 = stablehlo.convert %5 : (tensor<3x2xf16>) -> tensor<3x2xf32>
    return %6, %7, %8, %9 : tensor<3xf32>, tensor<3x2xf32>, tensor<3xf32>, tensor<3x2xf32>
  }
}
