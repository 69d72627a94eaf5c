package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestStory(t *testing.T) {
	demo.Test(t, `
a new cluster: 1 of [m0] may initialise
the next reconcile: 1 of [m0] may initialise
while m0 exists: 0 of [m1 m2] may initialise
once m0 is deleted: 1 of [m1 m2] may initialise
after an unlock: 1 of [m0] may initialise
`, story)
}
