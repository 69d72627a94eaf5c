// Command mutants shows that the simulation can fail. It breaks the protocol in one way at a time, through a
// build overlay that leaves the source alone. It expects a violation from each, and expects the seed that
// finds one to find it again, and to find none in the unbroken library. Run it from the module's root.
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
	if err := tryAll(context.Background(), chosen, testOf); err != nil {
		fmt.Println("FAILED:", err)
		os.Exit(1)
	}
}

// tryAll prints what becomes of each mutant, and returns the first failure.
func tryAll(ctx context.Context, chosen []mutant, testOf map[string]string) error {
	dir, err := os.MkdirTemp("", "leaselock-unbroken-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	unbroken, err := mutant{}.build(ctx, dir)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, m := range chosen {
		group.Go(func() error {
			finding, err := m.try(ctx, testOf[m.name], unbroken)
			if err != nil {
				finding = err.Error()
			}
			fmt.Printf("%-48s %s\n", m.name, finding)
			return err
		})
	}
	return group.Wait()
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

// build returns the simulation, built in dir with the mutant's edits.
func (m mutant) build(ctx context.Context, dir string) (simulation, error) {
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
	return simulation(program), nil
}

// A simulation is the path of a built program.
type simulation string

// run returns the seed and the text of the first violation that a test finds, or else what it printed.
func (s simulation) run(ctx context.Context, test string, from, schedules int) (seed int, text string, found bool) {
	// On one thread, Go orders things that happen at the same instant in nearly the same way each time.
	out, _ := exec.CommandContext(ctx, string(s), "-test.cpu=1", "-test.run", test,
		"-seed", strconv.Itoa(from), "-schedules", strconv.Itoa(schedules)).CombinedOutput()
	match := violation.FindSubmatch(out)
	if match == nil {
		return 0, string(out), false
	}
	seed, _ = strconv.Atoi(string(match[1])) // The pattern matches only digits.
	return seed, string(match[2]), true
}

// try looks for a seed on which the mutant fails the test, and the unbroken library does not.
func (m mutant) try(ctx context.Context, test string, unbroken simulation) (string, error) {
	dir, err := os.MkdirTemp("", "leaselock-mutant-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	broken, err := m.build(ctx, dir)
	if err != nil {
		return "", err
	}
	var findings []string
	for from := 1; len(findings) < maxSeeds; {
		seed, text, found := broken.run(ctx, test, from, maxSchedules)
		if !found {
			return "", fmt.Errorf("NOT CAUGHT: the simulation printed:\n%s", text)
		}
		if _, text, found := unbroken.run(ctx, test, seed, 1); found {
			return "", fmt.Errorf("PROVES NOTHING: the unbroken library fails seed %d too: %s", seed, text)
		}
		again := 0
		for range replays {
			if _, _, found := broken.run(ctx, test, seed, 1); found {
				again++
			}
		}
		findings = append(findings, fmt.Sprintf("seed %d, again %d times in %d: %s", seed, again, replays, text))
		if again >= minReplays {
			return strings.Join(findings, "; then "), nil
		}
		from = seed + 1
	}
	return "", errors.New("DOES NOT REPLAY: " + strings.Join(findings, "; "))
}
