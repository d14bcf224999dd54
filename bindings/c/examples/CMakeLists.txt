cmake_minimum_required(VERSION 3.13)
project(client C)

find_package(rdma-cep 0.1 REQUIRED)
add_executable(client client.c)
target_link_libraries(client rdma-cep::rcep)
