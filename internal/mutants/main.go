// Command mutants shows that the simulation can fail. It breaks the protocol in one way at a time, through a
// build overlay that leaves the source alone, and expects a violation from each. Run it from the module's root.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

type mutant struct{ name, file, from, to string }

var mutants = []mutant{
	{
		"no test on takeover", "internal/record/write.go",
		"p := append(r.sameVersion(),\n\t\tset(pathHolder, holder),", "p := append(Patch{},\n\t\tset(pathHolder, holder),",
	},
	{"no test on release", "internal/record/write.go", "Patch{test(pathHolder, r.Holder())}", "nil"},
	{"no test on Unclaim", "internal/record/claim.go", "r.free(r.sameVersion(), now)", "r.free(nil, now)"},
	{"an unconditional delete", "internal/record/delete.go", "Delete: &pre}", "Delete: &metav1.Preconditions{}}"},
	{"validity counted from the reply", "exchange.go", "v.sent = sent", "v.sent = sent.Add(time.Since(sent))"},
	{"no timer for loss", "keepalive.go", "func() { _, _ = h.state() }", "func() {}"},
	{
		"expiry by the local wall clock alone", "internal/record/expiry.go",
		"return max(left, -unchanged)", "return r.specTime().Add(ttl).Sub(now.Local)",
	},
	{"a count shared between goroutines", "lock.go", "if !l.t.sharedCount {", "if false {"},
	{"tokens from leaseTransitions", "internal/record/record.go", "r.revision(); ok {\n\t\treturn revision", "r.revision(); !ok {\n\t\treturn revision"},
	{"dead waiters never passed", "wait.go", "min(record.Grace(c.ahead, c.ttl), c.patience)", "time.Duration(c.ahead) * time.Hour"},
}

var violation = regexp.MustCompile(`(?s)-seed (\d+) .*?VIOLATION[^:]*: ([^\n]{1,90})`)

func main() {
	failed := false
	for _, m := range mutants {
		finding, err := m.try(context.Background())
		if err != nil {
			failed, finding = true, "NOT CAUGHT: "+err.Error()
		}
		fmt.Printf("%-38s %s\n", m.name, finding)
	}
	if failed {
		os.Exit(1)
	}
}

func (m mutant) try(ctx context.Context) (string, error) {
	source, err := os.ReadFile(m.file)
	if err != nil {
		return "", err
	}
	if n := strings.Count(string(source), m.from); n != 1 {
		return "", fmt.Errorf("%s has %q %d times: update the mutant", m.file, m.from, n)
	}
	dir, err := os.MkdirTemp("", "leaselock-mutant-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	broken, overlay := filepath.Join(dir, "broken.go"), filepath.Join(dir, "overlay.json")
	replacements, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{m.file: broken}})
	if err = errors.Join(err, os.WriteFile(overlay, replacements, 0o600),
		os.WriteFile(broken, []byte(strings.Replace(string(source), m.from, m.to, 1)), 0o600)); err != nil {
		return "", err
	}

	out, _ := exec.CommandContext(ctx, "go", "test", "-vet=off", "-overlay", overlay, "./internal/sim", "-schedules", "10000").CombinedOutput()
	found := violation.FindSubmatch(out)
	if found == nil {
		return "", fmt.Errorf("go test printed:\n%s", out)
	}
	return fmt.Sprintf("caught at seed %s: %s", found[1], found[2]), nil
}
