package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestStory(t *testing.T) {
	demo.Test(t, `
east obtains: ok
west obtains: leaselock: obtain label lease: held by "east"
east releases: ok
west obtains with its own update: ok
east obtains: leaselock: obtain label lease: held by "west"
`, story)
}
