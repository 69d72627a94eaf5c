package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestStory(t *testing.T) {
	demo.Test(t, `
another process takes one: ok
another process takes one: ok
the paused process wakes: fenced true, lock lost true
8 are left
`, story)
}
