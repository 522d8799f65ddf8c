// Scatter updates wholly outside the operand are dropped, not clamped or wrapped, including one whose
// column overflows into a valid flat offset.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<6x5xf32>, %arg1: tensor<7xi32>, %arg2: tensor<7xi64>, %arg3: tensor<7x5xf32>, %arg4: tensor<6x2xi32>, %arg5: tensor<6xf32>, %arg6: tensor<1xi32>) -> (tensor<6x5xf32> {jax.result_info = "result[0]"}, tensor<6x5xf32> {jax.result_info = "result[1]"}, tensor<6x5xf32> {jax.result_info = "result[2]"}, tensor<6x5xf32> {jax.result_info = "result[3]"}) {
    %0 = stablehlo.broadcast_in_dim %arg1, dims = [0] : (tensor<7xi32>) -> tensor<7x1xi32>
    %1 = "stablehlo.scatter"(%arg0, %0, %arg3) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg7: tensor<f32>, %arg8: tensor<f32>):
      %8 = stablehlo.add %arg7, %arg8 : tensor<f32>
      stablehlo.return %8 : tensor<f32>
    }) : (tensor<6x5xf32>, tensor<7x1xi32>, tensor<7x5xf32>) -> tensor<6x5xf32>
    %2 = stablehlo.broadcast_in_dim %arg2, dims = [0] : (tensor<7xi64>) -> tensor<7x1xi64>
    %3 = "stablehlo.scatter"(%arg0, %2, %arg3) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg7: tensor<f32>, %arg8: tensor<f32>):
      stablehlo.return %arg8 : tensor<f32>
    }) : (tensor<6x5xf32>, tensor<7x1xi64>, tensor<7x5xf32>) -> tensor<6x5xf32>
    %4 = "stablehlo.scatter"(%arg0, %arg4, %arg5) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0, 1], scatter_dims_to_operand_dims = [0, 1], index_vector_dim = 1>, unique_indices = false}> ({
    ^bb0(%arg7: tensor<f32>, %arg8: tensor<f32>):
      stablehlo.return %arg8 : tensor<f32>
    }) : (tensor<6x5xf32>, tensor<6x2xi32>, tensor<6xf32>) -> tensor<6x5xf32>
    %5 = stablehlo.slice %arg3 [0:1, 0:5] : (tensor<7x5xf32>) -> tensor<1x5xf32>
    %6 = stablehlo.reshape %5 : (tensor<1x5xf32>) -> tensor<5xf32>
    %7 = "stablehlo.scatter"(%arg0, %arg6, %6) <{indices_are_sorted = false, scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0]>, unique_indices = false}> ({
    ^bb0(%arg7: tensor<f32>, %arg8: tensor<f32>):
      stablehlo.return %arg8 : tensor<f32>
    }) : (tensor<6x5xf32>, tensor<1xi32>, tensor<5xf32>) -> tensor<6x5xf32>
    return %1, %3, %4, %7 : tensor<6x5xf32>, tensor<6x5xf32>, tensor<6x5xf32>, tensor<6x5xf32>
  }
}
