# Builds the test plugin as a user's project would.
cmake_minimum_required(VERSION 3.19)
project(plugin C)

foreach(refused 999 0.0.1...<0.1)
  find_package(pinlane ${refused} QUIET)
  if(pinlane_FOUND)
    message(FATAL_ERROR "${pinlane_VERSION} was taken for ${refused}")
  endif()
endforeach()
find_package(pinlane 0.1 REQUIRED)
find_package(pinlane ${VERSION} EXACT REQUIRED)

add_library(shared MODULE plugin.c)
target_link_libraries(shared PRIVATE pinlane::pinlane)
add_library(static MODULE plugin.c)
target_link_libraries(static PRIVATE pinlane::static)
