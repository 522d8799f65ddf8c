// Float to integer conversion of NaN and out-of-range values (unspecified by the spec; expects XLA's rule:
// NaN gives 0, the rest saturate).
// rtol=0.0 atol=0.0 signed_zero=false
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<67xf32>, %arg1: tensor<67xf64>) -> (tensor<67xi8> {jax.result_info = "result[0]"}, tensor<67xui8> {jax.result_info = "result[1]"}, tensor<67xi16> {jax.result_info = "result[2]"}, tensor<67xi32> {jax.result_info = "result[3]"}, tensor<67xui32> {jax.result_info = "result[4]"}, tensor<67xi64> {jax.result_info = "result[5]"}, tensor<67xui64> {jax.result_info = "result[6]"}, tensor<67xi8> {jax.result_info = "result[7]"}, tensor<67xui8> {jax.result_info = "result[8]"}, tensor<67xi16> {jax.result_info = "result[9]"}, tensor<67xi32> {jax.result_info = "result[10]"}, tensor<67xui32> {jax.result_info = "result[11]"}, tensor<67xi64> {jax.result_info = "result[12]"}, tensor<67xui64> {jax.result_info = "result[13]"}) {
    %0 = stablehlo.convert %arg0 : (tensor<67xf32>) -> tensor<67xi8>
    %1 = stablehlo.convert %arg0 : (tensor<67xf32>) -> tensor<67xui8>
    %2 = stablehlo.convert %arg0 : (tensor<67xf32>) -> tensor<67xi16>
    %3 = stablehlo.convert %arg0 : (tensor<67xf32>) -> tensor<67xi32>
    %4 = stablehlo.convert %arg0 : (tensor<67xf32>) -> tensor<67xui32>
    %5 = stablehlo.convert %arg0 : (tensor<67xf32>) -> tensor<67xi64>
    %6 = stablehlo.convert %arg0 : (tensor<67xf32>) -> tensor<67xui64>
    %7 = stablehlo.convert %arg1 : (tensor<67xf64>) -> tensor<67xi8>
    %8 = stablehlo.convert %arg1 : (tensor<67xf64>) -> tensor<67xui8>
    %9 = stablehlo.convert %arg1 : (tensor<67xf64>) -> tensor<67xi16>
    %10 = stablehlo.convert %arg1 : (tensor<67xf64>) -> tensor<67xi32>
    %11 = stablehlo.convert %arg1 : (tensor<67xf64>) -> tensor<67xui32>
    %12 = stablehlo.convert %arg1 : (tensor<67xf64>) -> tensor<67xi64>
    %13 = stablehlo.convert %arg1 : (tensor<67xf64>) -> tensor<67xui64>
    return %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13 : tensor<67xi8>, tensor<67xui8>, tensor<67xi16>, tensor<67xi32>, tensor<67xui32>, tensor<67xi64>, tensor<67xui64>, tensor<67xi8>, tensor<67xui8>, tensor<67xi16>, tensor<67xi32>, tensor<67xui32>, tensor<67xi64>, tensor<67xui64>
  }
}
