package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestStory(t *testing.T) {
	demo.Test(t, `
blue [10.0.0.3 10.0.1.1 10.0.1.2]
green [10.0.0.1 10.0.0.2 10.0.1.3]
`, story)
}
