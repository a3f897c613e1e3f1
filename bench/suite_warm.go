package main

func newWarmSuite() suite {
	return suite{name: "warm", title: "Warm requests per second, as a percentage of nginx's", rows: []row{
		{"npm-10kb", "npm index, 10 KB upstream", newThroughputMeasurement(npm10KB, newIndexRoute(), 0.55)},
		{"npm-1mb", "npm index, 1 MB", newThroughputMeasurement(npm1MB, newIndexRoute(), 0.50)},
		{"npm-15mb", "npm index, 15 MB", newThroughputMeasurement(npm15MB, newIndexRoute(), 0.70)},
		{"pypi", "PyPI page, 4,000 files", newThroughputMeasurement(pypi4000, newIndexRoute(), 0.65)},
		{"cargo", "cargo index, 300 versions", newThroughputMeasurement(crates300, newIndexRoute(), 0.50)},
		{"file-20kb", "20 KB file, of the package with the 15 MB index", newThroughputMeasurement(npm15MB, fileRoute, 0.40)},
		{"file-20mb", "20 MB file", newThroughputMeasurement(file20MB, fileRoute, 0.90)},
	}}
}
