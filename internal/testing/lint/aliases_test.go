package lint

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"strings"
	"testing"
)

// For an alias, go doc prints no fields, only the comment of its declaration. So that
// comment must describe the one type, and link to where its fields are.
func TestEveryPublicAliasLinksToItsType(t *testing.T) {
	for _, pkg := range []string{"engine", "client"} {
		aliases := 0
		for name, code := range read(t, `^`+pkg+`/[^/]*\.go$`) {
			if strings.HasSuffix(name, "_test.go") {
				continue
			}
			file, err := parser.ParseFile(token.NewFileSet(), name, code, parser.ParseComments|parser.SkipObjectResolution)
			if err != nil {
				t.Fatal(err)
			}
			for _, decl := range file.Decls {
				if decl, ok := decl.(*ast.GenDecl); ok {
					aliases += checkAliases(t, name, decl)
				}
			}
		}
		if aliases == 0 {
			t.Errorf("found no alias in %s", pkg)
		}
	}
}

// checkAliases checks the exported aliases that decl declares, and returns how many there are.
func checkAliases(t *testing.T, file string, decl *ast.GenDecl) (n int) {
	t.Helper()
	for _, spec := range decl.Specs {
		alias, ok := spec.(*ast.TypeSpec)
		if !ok || !alias.Assign.IsValid() || !alias.Name.IsExported() {
			continue
		}
		n++
		link := "[" + types.ExprString(alias.Type) + "]"
		if decl.Lparen.IsValid() {
			t.Errorf("%s: alias %s needs a declaration of its own", file, alias.Name)
		} else if !strings.Contains(decl.Doc.Text(), link) {
			t.Errorf("%s: the comment of alias %s does not link to %s", file, alias.Name, link)
		}
	}
	return n
}
