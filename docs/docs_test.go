package docs_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pages(t *testing.T) map[string]string {
	t.Helper()
	paths, err := filepath.Glob("*.md")
	must(t, err)
	texts := map[string]string{}
	for _, path := range append(paths, "../README.md", "../CONTRIBUTING.md") {
		text, err := os.ReadFile(path)
		must(t, err)
		texts[path] = string(text)
	}
	return texts
}

// Each Go block becomes the body of a function in testdata/scope.go.txt, which declares the names around it.
func TestGoBlocksCompile(t *testing.T) {
	scope, err := os.ReadFile("testdata/scope.go.txt")
	must(t, err)
	program, blocks := string(scope), 0
	for path, text := range pages(t) {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			program += "\nfunc _() error {\n//line " + path + ":1\n" + block[1] + "return nil\n}\n"
			blocks++
		}
	}
	if blocks == 0 {
		t.Fatal("found no Go blocks")
	}
	source, overlay := filepath.Join(t.TempDir(), "blocks.go"), filepath.Join(t.TempDir(), "overlay.json")
	replacements, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{"blocks.go": source}})
	must(t, err)
	must(t, os.WriteFile(source, []byte(program), 0o600))
	must(t, os.WriteFile(overlay, replacements, 0o600))
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-overlay", overlay, ".").
		CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	for path, text := range pages(t) {
		for _, link := range regexp.MustCompile(`\]\(([^)#:]+)[)#]`).FindAllStringSubmatch(text, -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(path), link[1])); err != nil {
				t.Errorf("%s: %v", path, err)
			}
		}
	}
}

func TestEveryOptionIsInTheReference(t *testing.T) {
	var source []byte
	for _, path := range []string{"../options.go", "../claim_options.go"} {
		text, err := os.ReadFile(path)
		must(t, err)
		source = append(source, text...)
	}
	reference := pages(t)["options.md"]
	for _, option := range regexp.MustCompile(`(?m)^func (With\w+)`).FindAllStringSubmatch(string(source), -1) {
		if !strings.Contains(reference, "| `"+option[1]+"`") {
			t.Errorf("options.md has no row for %s", option[1])
		}
	}
}
