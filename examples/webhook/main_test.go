package main

import (
	"testing"

	"github.com/leaselock/leaselock/internal/testing/demo"
)

func TestStory(t *testing.T) {
	demo.Test(t, `
dry-run create a as Shop: ok
create b as Shop: ok
dry-run create a as Shop: admission webhook "apps.example.com" denied the request: the name "Shop" is taken
rename b to Store: ok
create a as Shop: ok
rename a to Store: admission webhook "apps.example.com" denied the request: the name "Store" is taken
delete b: ok
rename a to Store: ok
create 10 as Blog at once: 1 admitted, 9 refused
`, story, installWebhook)
}
