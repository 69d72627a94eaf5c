// Command mutants shows that the simulation can fail. It breaks the protocol in one way at a time, through a
// build overlay that leaves the source alone. It expects a violation from each, and expects the seed that
// finds one to find it again. Run it from the module's root.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
)

const (
	maxSchedules        = 4000
	replays, minReplays = 10, 9
	// maxSeeds allows for a catch that hangs on the order of two things at one instant. Each seed tried is printed.
	maxSeeds = 2
)

type mutant struct {
	name  string
	edits []edit
}

type edit struct{ file, from, to string }

var violation = regexp.MustCompile(`(?s)-seed (\d+) .*?VIOLATION[^:]*: ([^\n]{1,70})`)

func main() {
	only := flag.String("run", "", "try only the mutants whose name matches this `regexp`")
	flag.Parse()
	wanted := regexp.MustCompile(*only)
	failed := false
	var chosen []mutant
	testOf := map[string]string{}
	for test, list := range mutants {
		for _, m := range list {
			if _, err := m.sources(); err != nil {
				failed = true
				fmt.Printf("%-48s STALE: %v\n", m.name, err)
			}
			if wanted.MatchString(m.name) {
				chosen, testOf[m.name] = append(chosen, m), test
			}
		}
	}
	if failed {
		os.Exit(1)
	}
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, m := range chosen {
		group.Go(func() error {
			finding, err := m.try(context.Background(), testOf[m.name])
			if err != nil {
				finding = err.Error()
			}
			fmt.Printf("%-48s %s\n", m.name, finding)
			return err
		})
	}
	if group.Wait() != nil {
		os.Exit(1)
	}
}

// sources returns the broken text of each file that the mutant changes.
func (m mutant) sources() (map[string]string, error) {
	texts := map[string]string{}
	for _, e := range m.edits {
		if _, read := texts[e.file]; !read {
			source, err := os.ReadFile(e.file)
			if err != nil {
				return nil, err
			}
			texts[e.file] = string(source)
		}
		if n := strings.Count(texts[e.file], e.from); n != 1 {
			return nil, fmt.Errorf("%s has %q %d times: update the mutant", e.file, e.from, n)
		}
		texts[e.file] = strings.Replace(texts[e.file], e.from, e.to, 1)
	}
	return texts, nil
}

// build returns the path of the simulation, built in dir with the mutant's edits.
func (m mutant) build(ctx context.Context, dir string) (string, error) {
	texts, err := m.sources()
	overlay := struct{ Replace map[string]string }{map[string]string{}}
	for file, text := range texts {
		overlay.Replace[file] = filepath.Join(dir, strings.ReplaceAll(file, "/", "_"))
		err = errors.Join(err, os.WriteFile(overlay.Replace[file], []byte(text), 0o600))
	}
	text, marshalErr := json.Marshal(overlay)
	path, program := filepath.Join(dir, "overlay.json"), filepath.Join(dir, "sim")
	if err = errors.Join(err, marshalErr, os.WriteFile(path, text, 0o600)); err != nil {
		return "", err
	}
	build := exec.CommandContext(ctx, "go", "test", "-c", "-vet=off", "-ldflags=-s -w", "-overlay", path, "-o", program,
		"./internal/testing/sim")
	if out, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("STALE: it does not compile:\n%s", out)
	}
	return program, nil
}

func (m mutant) try(ctx context.Context, test string) (string, error) {
	dir, err := os.MkdirTemp("", "leaselock-mutant-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	program, err := m.build(ctx, dir)
	if err != nil {
		return "", err
	}
	simulate := func(seed string, schedules int) (found [][]byte, out []byte) {
		// On one thread, Go orders things that happen at the same instant in nearly the same way each time.
		out, _ = exec.CommandContext(ctx, program, "-test.cpu=1", "-test.run", test,
			"-seed", seed, "-schedules", strconv.Itoa(schedules)).CombinedOutput()
		return violation.FindSubmatch(out), out
	}
	var findings []string
	for from := 1; len(findings) < maxSeeds; {
		found, out := simulate(strconv.Itoa(from), maxSchedules)
		if found == nil {
			return "", fmt.Errorf("NOT CAUGHT: the simulation printed:\n%s", out)
		}
		again := 0
		for range replays {
			if found, _ := simulate(string(found[1]), 1); found != nil {
				again++
			}
		}
		findings = append(findings,
			fmt.Sprintf("seed %s, again %d times in %d: %s", found[1], again, replays, found[2]))
		if again >= minReplays {
			return strings.Join(findings, "; then "), nil
		}
		seed, _ := strconv.Atoi(string(found[1])) // The pattern matches only digits.
		from = seed + 1
	}
	return "", errors.New("DOES NOT REPLAY: " + strings.Join(findings, "; "))
}
