// Gather must clamp each start so the whole slice fits, for negative, huge, 64-bit, unsigned and 8-bit
// indices alike.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<300x2xf32>, %arg1: tensor<5x7xf32>, %arg2: tensor<6x2xi32>, %arg3: tensor<19xi32>, %arg4: tensor<19xi64>, %arg5: tensor<19xui32>, %arg6: tensor<19xi8>, %arg7: tensor<19xui8>) -> (tensor<19x2xf32> {jax.result_info = "result[0]"}, tensor<19x2xf32> {jax.result_info = "result[1]"}, tensor<19x2xf32> {jax.result_info = "result[2]"}, tensor<19x2xf32> {jax.result_info = "result[3]"}, tensor<19x2xf32> {jax.result_info = "result[4]"}, tensor<6x2x3xf32> {jax.result_info = "result[5]"}) {
    %0 = stablehlo.broadcast_in_dim %arg3, dims = [0] : (tensor<19xi32>) -> tensor<19x1xi32>
    %1 = "stablehlo.gather"(%arg0, %0) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1, 2>}> : (tensor<300x2xf32>, tensor<19x1xi32>) -> tensor<19x2xf32>
    %2 = stablehlo.broadcast_in_dim %arg4, dims = [0] : (tensor<19xi64>) -> tensor<19x1xi64>
    %3 = "stablehlo.gather"(%arg0, %2) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1, 2>}> : (tensor<300x2xf32>, tensor<19x1xi64>) -> tensor<19x2xf32>
    %4 = stablehlo.broadcast_in_dim %arg5, dims = [0] : (tensor<19xui32>) -> tensor<19x1xui32>
    %5 = "stablehlo.gather"(%arg0, %4) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1, 2>}> : (tensor<300x2xf32>, tensor<19x1xui32>) -> tensor<19x2xf32>
    %6 = stablehlo.broadcast_in_dim %arg6, dims = [0] : (tensor<19xi8>) -> tensor<19x1xi8>
    %7 = "stablehlo.gather"(%arg0, %6) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1, 2>}> : (tensor<300x2xf32>, tensor<19x1xi8>) -> tensor<19x2xf32>
    %8 = stablehlo.broadcast_in_dim %arg7, dims = [0] : (tensor<19xui8>) -> tensor<19x1xui8>
    %9 = "stablehlo.gather"(%arg0, %8) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 1, 2>}> : (tensor<300x2xf32>, tensor<19x1xui8>) -> tensor<19x2xf32>
    %10 = "stablehlo.gather"(%arg1, %arg2) <{dimension_numbers = #stablehlo.gather<offset_dims = [1, 2], start_index_map = [0, 1], index_vector_dim = 1>, indices_are_sorted = false, slice_sizes = array<i64: 2, 3>}> : (tensor<5x7xf32>, tensor<6x2xi32>) -> tensor<6x2x3xf32>
    return %1, %3, %5, %7, %9, %10 : tensor<19x2xf32>, tensor<19x2xf32>, tensor<19x2xf32>, tensor<19x2xf32>, tensor<19x2xf32>, tensor<6x2x3xf32>
  }
}
