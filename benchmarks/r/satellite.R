# The Statlog Landsat table as a CSV file: Rscript satellite.R file
data(Satellite, package = "mlbench")
write.csv(Satellite, commandArgs(trailingOnly = TRUE)[1], row.names = FALSE)
